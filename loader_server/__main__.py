from loader_server.commands.main import main

main(prog_name="loader-server")
