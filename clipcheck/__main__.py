from clipcheck.cli import main

raise SystemExit(main())
