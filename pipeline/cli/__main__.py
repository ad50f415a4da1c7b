from findling.pipeline.cli import main

main()
