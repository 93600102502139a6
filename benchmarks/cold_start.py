"""The first comparison of each example model on a GPU, with no compiled kernel in any cache.

python -m benchmarks.cold_start
"""

import multiprocessing
import os
import tempfile
import time

import gradlab as gl

MODELS = ["conv1d_norm", "unet", "mlp_batchnorm", "mish_mlp", "groupnorm_cnn"]


def first_comparison(name):
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(CUPY_CACHE_DIR=folder, GRADLAB_CACHE_DIR=folder, CUDA_CACHE_PATH=folder)
        example, start = gl.examples.load(name), time.perf_counter()
        report = gl.compare(
            example.model,
            example.inputs,
            "cuda/float16",
            loss=example.loss,
            target=example.target,
            progress=False,
        )
        assert report.ok, report.diagnosis
        return time.perf_counter() - start


if __name__ == "__main__":
    # Compiling takes one core each.
    workers = max(1, min(len(MODELS), os.cpu_count() // 2))
    with multiprocessing.get_context("spawn").Pool(workers, maxtasksperchild=1) as pool:
        for name, seconds in zip(MODELS, pool.map(first_comparison, MODELS, chunksize=1), strict=True):
            print(f"{name:16}{seconds:5.1f} s")
