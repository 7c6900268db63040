"""`pytest -m cuda`, on several processes, since most of its time goes into compiling."""

from collections import Counter

from bench.gpu.jobs import ONE_THREAD


def start(jobs, paths, n_workers):
    """Returns a function that takes a deadline and gives this part of the report."""
    claims = jobs.folder / "claims"
    claims.mkdir()
    selection = ("-k", "emulated") if jobs.emulated else ("-m", "cuda")
    workers = [
        jobs.pytest(
            f"tests-{number}",
            *(
                *paths,
                *selection,
                f"--claims={claims}",
                f"--first={number / n_workers}",
                "--tb=short",
            ),
            **ONE_THREAD,
        )
        for number in range(n_workers)
    ]

    def finish(deadline):
        for worker in workers:
            worker.finish(deadline)
        return _outcome(workers)

    return finish


def _outcome(workers):
    records = [each for worker in workers for each in worker.records()]
    tests = {each["test"]: each for each in records if "test" in each}
    files = {each["file"]: each for each in records if "file" in each}
    counts = Counter(each["outcome"] for each in tests.values())
    n_unfinished = max((each.get("collected", 0) for each in records), default=0) - len(tests)
    failures = {
        name: each["reason"]
        for name, each in (files | tests).items()
        if each["outcome"] == "failed"
    }
    skipped_files = {name: each["reason"] for name, each in files.items() if name not in failures}
    # Pytest exits with 1 when tests have failed, which are listed already.
    failures |= {
        w.name: w.last_words() for w in workers if w.status not in (0, 1) or not w.records()
    }
    summary = (
        f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped, "
        f"{n_unfinished} not run; {len(skipped_files)} files skipped for missing packages"
    )
    return {
        "passed": counts["passed"] > 0 and not failures and not n_unfinished,
        "summary": summary,
        "failures": failures,
        "skipped_tests": Counter(t["reason"] for t in tests.values() if t["outcome"] == "skipped"),
        "skipped_files": skipped_files,
    }
