/* Fills the gaps of Wine 8 that keep zig for Windows from working. LD_PRELOAD loads it.
 *
 * Wine's ntdll.so binds its own calls, so this replaces them in its table of system calls. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <stdint.h>
#include <sys/mman.h>

#define NT __attribute__((ms_abi)) uint32_t
typedef void* Pointer;

NT NtLockFile(Pointer, Pointer, Pointer, Pointer, Pointer, Pointer, Pointer, Pointer, char, char);
NT NtUnlockFile(Pointer, Pointer, Pointer, Pointer, Pointer);
NT NtSetInformationFile(Pointer, Pointer, Pointer, uint32_t, int);
NT NtQueryAttributesFile(Pointer, Pointer);
NT NtQueryInformationFile(Pointer, Pointer, Pointer, uint32_t, int);
NT NtOpenFile(Pointer, uint32_t, Pointer, Pointer, uint32_t, uint32_t);
NT NtClose(Pointer);

/* Wine refuses the status block, which Windows demands, and has another code for a busy file. */
static NT lock(Pointer file, Pointer event, Pointer routine, Pointer context, Pointer status,
               Pointer offset, Pointer count, Pointer key, char at_once, char exclusive) {
  const uint32_t result =
      NtLockFile(file, event, routine, context, 0, offset, count, key, at_once, exclusive);
  return result == 0xC0000054 ? 0xC0000055 : result;
}

static NT unlock(Pointer file, Pointer status, Pointer offset, Pointer count, Pointer key) {
  return NtUnlockFile(file, 0, offset, count, 0);
}

/* It lacks the newer ways to delete and rename. With the answer of an old Windows, zig does
 * without. */
static NT set_information(Pointer file, Pointer status, Pointer data, uint32_t bytes, int kind) {
  enum { kDispositionEx = 64, kRenameEx = 65 };
  if (kind == kDispositionEx || kind == kRenameEx) return 0xC0000003; /* an invalid class */
  return NtSetInformationFile(file, status, data, bytes, kind);
}

/* It takes a name that is relative to an open folder for one in the working folder. */
static NT query_attributes(Pointer name, Pointer attributes) {
  enum { kReadAttributes = 0x80, kShareAll = 7, kBasic = 4, kBasicBytes = 40 };
  Pointer file, status[2];
  uint32_t result = NtOpenFile(&file, kReadAttributes, name, status, kShareAll, 0);
  if (result != 0) return result;
  result = NtQueryInformationFile(file, status, attributes, kBasicBytes, kBasic);
  NtClose(file);
  return result;
}

__attribute__((constructor)) static void replace_calls(void) {
  Dl_info ntdll;
  dladdr(NtLockFile, &ntdll);
  char* const base = ntdll.dli_fbase;
  const Elf64_Ehdr* const header = ntdll.dli_fbase;
  const Elf64_Phdr* segment = (Pointer)(base + header->e_phoff);
  while (segment->p_type != PT_GNU_RELRO) ++segment;
  char* const page = base + (segment->p_vaddr & -4096);
  char* const end = base + segment->p_vaddr + segment->p_memsz;
  mprotect(page, end - page, PROT_READ | PROT_WRITE);
  for (Pointer* entry = (Pointer)page; (char*)entry < end; ++entry) {
    if (*entry == NtLockFile) *entry = lock;
    if (*entry == NtQueryAttributesFile) *entry = query_attributes;
    if (*entry == NtUnlockFile) *entry = unlock;
    if (*entry == NtSetInformationFile) *entry = set_information;
  }
}
