from calfnet.cli import main

main(prog_name="calfnet")
