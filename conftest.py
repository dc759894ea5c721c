pytest_plugins = ["clipcheck.fixtures.plugin"]
