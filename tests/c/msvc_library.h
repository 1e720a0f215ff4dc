// What ggml.h and ggml_nd.h use of Microsoft's C library, whose headers come only with Windows.

#pragma once

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct _iobuf FILE;

void * malloc(size_t);
void   free(void *);
long   strtol(const char *, char **, int);
void * memcpy(void *, const void *, size_t);
void * memset(void *, int, size_t);
int    memcmp(const void *, const void *, size_t);
int    strcmp(const char *, const char *);
float  sqrtf(float);
float  erff(float);

#ifdef __cplusplus
}
#endif
