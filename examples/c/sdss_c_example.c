/* A C extension that calls the kernels without the GIL, on one stage of contiguous arrays:
 * float64 numbers and int64 treatments. */
#include "sdss_fast.h"

static const sdss_api *sdss;

/* Release the buffers. Return `value`, or raise ValueError if `status` is an error. */
static PyObject *build_result(int status, double value, Py_buffer *buffers, int n_buffers) {
    for (int i = 0; i < n_buffers; i++) PyBuffer_Release(&buffers[i]);
    if (status != SDSS_OK) return PyErr_Format(PyExc_ValueError, "status %d", status);
    return PyFloat_FromDouble(value);
}

/* surrogate(scores, treatments, weights, gradient_out) -> J */
static PyObject *surrogate(PyObject *self, PyObject *args) {
    Py_buffer buffers[4];
    Py_buffer *scores = &buffers[0];
    Py_buffer *treatments = &buffers[1];
    Py_buffer *weights = &buffers[2];
    Py_buffer *gradient = &buffers[3];
    if (!PyArg_ParseTuple(args, "y*y*y*w*", scores, treatments, weights, gradient)) return NULL;
    int64_t n_records = treatments->len / 8;
    int64_t n_treatments = n_records ? scores->len / 8 / n_records : 0;
    sdss_log log = {n_treatments, treatments->buf, 1, weights->buf, 1, NULL, 0, 0};
    sdss_score_stage stage = {scores->buf, n_treatments, 1, gradient->buf, n_treatments, 1, log};
    int status = SDSS_BAD_ARGUMENT;
    double value = 0;
    Py_BEGIN_ALLOW_THREADS
    if (weights->len == treatments->len && gradient->len == scores->len)
        status = sdss->surrogate(&stage, 1, n_records, SDSS_FLOAT64, SDSS_PRODUCT, &value);
    Py_END_ALLOW_THREADS
    return build_result(status, value, buffers, 4);
}

/* climb(features, treatments, weights, theta, step_size, n_steps) -> J
 * Run gradient ascent on linear scores, updating theta in place. */
static PyObject *climb(PyObject *self, PyObject *args) {
    Py_buffer buffers[4];
    Py_buffer *features = &buffers[0];
    Py_buffer *treatments = &buffers[1];
    Py_buffer *weights = &buffers[2];
    Py_buffer *parameters = &buffers[3];
    double step_size;
    int n_steps;
    if (!PyArg_ParseTuple(args, "y*y*y*w*di", features, treatments, weights, parameters, &step_size, &n_steps))
        return NULL;
    int64_t n_records = treatments->len / 8;
    int64_t n_features = n_records ? features->len / 8 / n_records : 0;
    int64_t n_parameters = parameters->len / 8;
    int64_t n_treatments = n_features ? n_parameters / n_features + 1 : 0;
    sdss_log log = {n_treatments, treatments->buf, 1, weights->buf, 1, NULL, 0, 0};
    sdss_linear_stage stage = {features->buf, n_features, n_features, 1, log};
    double *theta = parameters->buf;
    double *gradient = malloc(parameters->len);
    sdss_linear *linear = NULL;
    int status = SDSS_BAD_ARGUMENT;
    double value = 0;
    Py_BEGIN_ALLOW_THREADS
    if (weights->len == treatments->len)
        status = sdss->linear_create(&stage, 1, n_records, SDSS_FLOAT64, SDSS_PRODUCT, &linear, NULL, 0);
    /* The last pass only evaluates J at the final theta. */
    for (int step = 0; status == SDSS_OK && step <= n_steps; step++) {
        status = sdss->linear_pass(linear, theta, n_parameters, 0, n_records, &value, gradient);
        if (status == SDSS_OK && step < n_steps)
            for (int64_t i = 0; i < n_parameters; i++) theta[i] += step_size * gradient[i];
    }
    sdss->linear_free(linear);
    Py_END_ALLOW_THREADS
    free(gradient);
    return build_result(status, value, buffers, 4);
}

static PyMethodDef methods[] = {
    {"surrogate", surrogate, METH_VARARGS, NULL}, {"climb", climb, METH_VARARGS, NULL}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "sdss_c_example", NULL, -1, methods};

PyMODINIT_FUNC PyInit_sdss_c_example(void) {
    sdss = sdss_import();
    return sdss ? PyModule_Create(&module) : NULL;
}
