/* The C API of sdss_fast in a Python process, which compiles the kernels for the host CPU.
 *
 * Call sdss_import() once, with the GIL held. After that, every function may be called from any
 * thread, without the GIL. The first calls of surrogate and of linear_create in each precision take
 * the GIL themselves, so they deadlock if the thread that holds it is waiting for the caller.
 */
#ifndef SDSS_FAST_H
#define SDSS_FAST_H

#include <Python.h>

#include "sdss.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Functions are only ever appended to sdss_api, and each addition increments this version. */
#define SDSS_API_VERSION 1

/* The function table. sdss.h documents the functions. */
typedef struct {
    int version;
    int (*surrogate)(const sdss_score_stage *stages, int64_t n_stages, int64_t n_records,
                     int precision, int surrogate, double *value);
    int (*linear_create)(const sdss_linear_stage *stages, int64_t n_stages, int64_t n_records,
                         int precision, int surrogate, sdss_linear **linear, char *message,
                         size_t message_size);
    int (*linear_pass)(const sdss_linear *linear, const double *theta, int64_t size, int64_t begin,
                       int64_t end, double *value, double *gradient);
    void (*linear_free)(sdss_linear *linear);
} sdss_api;

/* Returns NULL, with a Python exception set, if sdss_fast is missing or too old. */
static inline const sdss_api *sdss_import(void) {
    PyObject *module = PyImport_ImportModule("sdss_fast.capi");
    const sdss_api *api = module ? (const sdss_api *)PyCapsule_Import("sdss_fast.capi._C_API", 0) : NULL;
    Py_XDECREF(module);
    if (api && api->version < SDSS_API_VERSION) {
        PyErr_SetString(PyExc_ImportError, "the installed sdss_fast is older than sdss_fast.h");
        return NULL;
    }
    return api;
}

#ifdef __cplusplus
}
#endif
#endif
