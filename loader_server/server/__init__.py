"""The process that trainers talk to. It schedules and sends, and never touches a pixel."""
