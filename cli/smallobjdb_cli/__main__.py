from smallobjdb_cli.main import run

run()
