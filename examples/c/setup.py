"""With sdss_fast installed: python setup.py build_ext --inplace"""

from setuptools import Extension, setup

import sdss_fast

extension = Extension("sdss_c_example", ["sdss_c_example.c"], [sdss_fast.get_include()])
setup(name="sdss-c-example", ext_modules=[extension])
