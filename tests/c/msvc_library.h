// What ggml.h and ggml_nd.h use of Microsoft's C library, whose headers come only with Windows.

#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct _iobuf FILE;

#define INFINITY __builtin_inff()
#define SEEK_SET 0
#define stderr   (__acrt_iob_func(2))
#define errno    (*_errno())

void * malloc(size_t);
void * calloc(size_t, size_t);
void   free(void *);
long   strtol(const char *, char **, int);
void * memcpy(void *, const void *, size_t);
void * memmove(void *, const void *, size_t);
void * memset(void *, int, size_t);
int    memcmp(const void *, const void *, size_t);
int    strcmp(const char *, const char *);
int    strncmp(const char *, const char *, size_t);
size_t strlen(const char *);
char * strerror(int);
void * realloc(void *, size_t);
int    atexit(void (*)(void));
int    snprintf(char *, size_t, const char *, ...);
int    fprintf(FILE *, const char *, ...);
size_t fread(void *, size_t, size_t, FILE *);
size_t fwrite(const void *, size_t, size_t, FILE *);
int    _fseeki64(FILE *, long long, int);
int    fflush(FILE *);
int    fclose(FILE *);
FILE * __acrt_iob_func(unsigned);
int *  _errno(void);
float  sqrtf(float);
float  erff(float);
float  expf(float);
float  sinf(float);
double fabs(double);

#ifdef __cplusplus
}
#endif
