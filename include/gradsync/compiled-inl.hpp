#pragma once

// The one translation unit of gradsync::compiled includes this, with GRADSYNC_COMPILED defined.

#include "gradsync/adamw-inl.hpp"
#include "gradsync/adapter_access-inl.hpp"
#include "gradsync/buffers-inl.hpp"
#include "gradsync/checkpoint-inl.hpp"
#include "gradsync/collectives-inl.hpp"
#include "gradsync/device/host/device-inl.hpp"
#include "gradsync/norm_group-inl.hpp"
#include "gradsync/reducer-inl.hpp"
#include "gradsync/sharded_optimizer-inl.hpp"
#include "gradsync/slot-inl.hpp"
#include "gradsync/sparse-inl.hpp"
