#pragma once

// All of gradsync that needs only the standard library.

#include "gradsync/adapters/span.hpp"
#include "gradsync/bucketing/by_arrival.hpp"
#include "gradsync/bucketing/groups.hpp"
#include "gradsync/bucketing/sharded.hpp"
#include "gradsync/norm_group.hpp"
#include "gradsync/precision/int8_wire.hpp"
#include "gradsync/precision/narrow_wire.hpp"
#include "gradsync/reducer.hpp"
#include "gradsync/version.hpp"
