from redkiln.app.cli import main

main(prog_name="redkiln")
