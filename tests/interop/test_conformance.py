"""The official suite's client scenarios, but for sign-in and the skills extension."""

import pytest

from tests.conformance.suite import listed_scenarios, run_scenario

SCENARIOS = {
    "2025-11-25": [
        "initialize",
        "tools_call",
        "elicitation-sep1034-client-defaults",
        "sse-retry",
        "json-schema-2020-12-preservation",
    ],
    "2026-07-28": [
        "tools_call",
        "request-metadata",
        "sep-2322-client-request-state",
        "http-standard-headers",
        "http-custom-headers",
        "http-invalid-tool-headers",
        "json-schema-ref-no-deref",
        "json-schema-2020-12-preservation",
    ],
}


@pytest.mark.parametrize(
    ("revision", "scenario"), [(revision, name) for revision, names in SCENARIOS.items() for name in names]
)
def test_scenario_passes(revision, scenario):
    run_scenario(scenario, revision)


def test_no_scenario_is_left_out():
    listed = {name: tags for name, tags in listed_scenarios().items() if not name.startswith("auth/")}
    for revision, names in SCENARIOS.items():
        assert sorted(names) == sorted(name for name, tags in listed.items() if revision in tags)
