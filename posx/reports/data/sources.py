from posx.reports.sources import folder_verdict  # noqa: F401
