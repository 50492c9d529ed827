#pragma once

// Functions in the `-inl.hpp` files are inline by default. With GRADSYNC_COMPILED, headers leave
// those files out, and the target gradsync::compiled builds them once.
#ifdef GRADSYNC_COMPILED
#define GRADSYNC_INLINE
#else
#define GRADSYNC_INLINE inline
#endif
