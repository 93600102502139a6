from tests.test_notebooks import run, verdicts  # noqa: F401


def test_the_repair_notebook(run):  # noqa: F811
    claims = (
        "assert step > 200 and reproducer.inputs.size == 1 and plan.layers == {'1': "
        "'float64'} and final_loss < 0.5"
    )
    reports = run("repair", afterwards=claims)
    assert verdicts(reports) == {"caught": [("1", "backward", "overflow")], "planned_report": []}
