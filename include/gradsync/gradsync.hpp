#pragma once

// The reducer and its policies, which need only the standard library. So do sparse.hpp,
// buffers.hpp, sharded_optimizer.hpp and adamw.hpp, which are left out to save compile time.

#include "gradsync/adapters/layers.hpp"
#include "gradsync/adapters/span.hpp"
#include "gradsync/bucketing/by_arrival.hpp"
#include "gradsync/bucketing/groups.hpp"
#include "gradsync/bucketing/sharded.hpp"
#include "gradsync/collectives.hpp"
#include "gradsync/norm_group.hpp"
#include "gradsync/precision/int8_wire.hpp"
#include "gradsync/precision/narrow_wire.hpp"
#include "gradsync/reducer.hpp"
#include "gradsync/version.hpp"
