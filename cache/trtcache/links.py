"""The paths that a record's `links` hold. They are part of the record's format, also in a local cache."""


def engine_link(key: str, resource: str = "") -> str:
    return f"/engines/{key}/{resource}".removesuffix("/")


def calibration_links(key: str) -> dict[str, str]:
    return {"self": f"/calibrations/{key}/record", "table": f"/calibrations/{key}"}


ANALYSIS_LINKS = {"self": "/analyses"}


def comparison_links(key: str) -> dict[str, str]:
    return {"self": f"/comparisons/{key}"}
