from redink.cli import main

main()
