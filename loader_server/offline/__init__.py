"""Work on a config's data that needs no running server: describing, checking, preparing and picturing it."""
