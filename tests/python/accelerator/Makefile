# Builds $(BUILD)/libsimulated.so. build.sh sets BUILD and TORCH, and runs it from the root.
# Each object is one translation unit, since most of the time goes to headers.

here := tests/python/accelerator/csrc
CUDA_HOME ?= /usr/local/cuda
cuda := $(CUDA_HOME)/include $(CUDA_HOME)/include/cccl $(addsuffix /include,$(NCCL_ROOT))
flags := -std=c++20 -Wall -Wextra $(if $(CI),-Werror) -fPIC -fvisibility=hidden -MMD -MP \
  -I. -Itests $(addprefix -isystem ,$(cuda))
simulated := -Iinclude -Itests/sim/include -DTHRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP

simulator_sources := $(filter-out %_test.cpp,$(sort $(wildcard tests/sim/*.cpp))) \
  $(here)/runtime.cpp $(here)/allocator.cpp
simulator_flags := -O1 $(simulated)
backend_sources := examples/python/csrc/nccl.cu
backend_flags := -O0 $(simulated)
counting_sources := $(here)/round_trips.cpp
counting_flags := $(backend_flags)
device_sources := $(here)/device.cpp $(here)/operators.cpp $(here)/sparse.cpp \
  $(here)/process_group.cpp
device_flags := -O0 -isystem $(TORCH)/include

# PyTorch has loaded the real CUDA and NCCL, and -Bsymbolic keeps our calls from reaching them.
$(BUILD)/libsimulated.so: $(BUILD)/device.o $(BUILD)/backend.o $(BUILD)/counting.o $(BUILD)/simulator.o
	$(CXX) -shared -Wl,-Bsymbolic,--no-undefined $^ -L$(TORCH)/lib -lc10 -ltorch_cpu -o $@.new
	mv $@.new $@

$(BUILD)/%.o: $(BUILD)/%.cpp
	$(CXX) $(flags) $($*_flags) -c $< -o $@

# Written only when the sources or the flags have changed.
$(BUILD)/%.cpp: always
	@{ echo '// $(flags) $($*_flags)'; printf '#include "%s"\n' $($*_sources); } >$@.new
	@if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi

.PHONY: always
.SECONDARY:
-include $(wildcard $(BUILD)/*.d)
