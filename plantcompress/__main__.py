from plantcompress.cli.main import main

main()
