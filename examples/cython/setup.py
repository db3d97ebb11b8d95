"""With sdss_fast installed: python setup.py build_ext --inplace"""

from Cython.Build import cythonize
from setuptools import Extension, setup

import sdss_fast

extension = Extension("sdss_cython_example", ["sdss_cython_example.pyx"], [sdss_fast.get_include()])
setup(name="sdss-cython-example", ext_modules=cythonize([extension]))
