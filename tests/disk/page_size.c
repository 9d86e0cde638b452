/* Preloaded, this tells LMDB that the kernel's pages have PAGE_BYTES bytes. The rest of the process hears the truth. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#include <unistd.h>

extern long __sysconf(int name);

long sysconf(int name) {
    Dl_info caller;
    int is_lmdb = name == _SC_PAGESIZE && dladdr(__builtin_return_address(0), &caller) &&
                  strstr(caller.dli_fname, "/lmdb/");
    return is_lmdb ? PAGE_BYTES : __sysconf(name);
}
