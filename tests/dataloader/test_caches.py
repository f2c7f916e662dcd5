from loader_server.runtime.inputs.records import is_being_written
from tests.kit import run_python, wait_until


def test_a_single_pass_fills_only_the_disk_and_a_second_fills_memory_from_it(photos, tmp_path):
    script = """
        import pathlib, sys, numpy, PIL.Image, loader_server
        from loader_server.cache.disk import pacing
        from loader_server.cache.disk.folder import Folder

        class Photos:
            paths = sorted(pathlib.Path(sys.argv[1]).rglob("*.jpg"))[:20]

            def __len__(self):
                return len(self.paths)

            def __getitem__(self, index):
                return numpy.array(PIL.Image.open(self.paths[index]).crop((3, 5, 43, 35)))

        def hits(**cache):
            options = {"num_workers": 1, "cache": cache, "multiprocessing_context": "fork"}
            [batch] = loader = loader_server.DataLoader(Photos(), 20, **options)
            assert numpy.array_equal(batch, [Photos()[index] for index in range(20)])
            return loader.stats()["cache_hits"]

        pacing._MOST_CREDIT = 30
        print(hits(dir="cache"), Folder(pathlib.Path("cache")).ledger().entries >= 20)
        print(hits(dir="cache"), hits())
    """
    wait_until(lambda: not any(map(is_being_written, photos.rglob("*.jpg"))))
    assert run_python(script, photos, folder=tmp_path, cwd=tmp_path) == "0 True\n0 20\n"
