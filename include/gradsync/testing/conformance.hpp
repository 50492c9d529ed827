#pragma once

// A suite for each concept. A concept checks signatures; these check what the signatures promise.

#include "gradsync/testing/backend.hpp"
#include "gradsync/testing/bucketing.hpp"
#include "gradsync/testing/parameter_view.hpp"
#include "gradsync/testing/precision.hpp"
#include "gradsync/testing/unused.hpp"
