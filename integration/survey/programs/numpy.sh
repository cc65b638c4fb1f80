# numpy, with OpenBLAS
# executables: python3.12
OPENBLAS_NUM_THREADS=1 "$CONDA/bin/python" -c '
import numpy
x = numpy.random.default_rng(1).random((700, 700))
for _ in range(12):
    numpy.linalg.svd(x @ x), numpy.fft.fft2(x), numpy.sort(numpy.exp(x), axis=None)'
