from nandbg._cli.main import main

raise SystemExit(main())
