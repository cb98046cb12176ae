from doqjax.cli import main

raise SystemExit(main())
