from concurrent.futures import ThreadPoolExecutor

from redkiln.engine.common.cached_results import CachedResult


def test_writers_of_one_entry_neither_fail_nor_mix_their_results():
    results = [letter * length for letter, length in zip("abcd", (10, 1_000, 10_000, 100_000), strict=True)]

    def write_and_read(result):
        entry = CachedResult("hashes", str, "one model")
        entry.put(result)
        return entry.get()

    with ThreadPoolExecutor(len(results)) as writers:
        assert set(writers.map(write_and_read, 25 * results)) <= set(results)
