from gpusmo.cli import main

main()
