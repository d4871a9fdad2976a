from tagray.cli import main

main()
