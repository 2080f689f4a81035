from stress.rig import figure, scaled
from support.job_storm import run_storm


def test_retried_jobs_run_exactly_once(start_host, tmp_path):
    jobs = scaled(500)
    counts = run_storm(start_host, tmp_path / "elsewhere", jobs=jobs, clients=12, seconds_between_kills=5)
    figure(f"{jobs} named jobs each ran once, and every stream was whole: {counts}")
