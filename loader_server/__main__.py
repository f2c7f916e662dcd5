from loader_server.cli.main import main

main(prog_name="loader-server")
