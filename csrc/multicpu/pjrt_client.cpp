// The PJRT calls that describe the client, its devices and their memory.
#include <unistd.h>

#include "pjrt_types.h"
#include "runtime.h"

namespace multicpu {
namespace {

PJRT_Client* MakeClient(Topology topology) {
  auto* client = new PJRT_Client;
  client->process = topology.process;
  client->type_bytes = std::move(topology.type_bytes);
  for (auto [id, process] : topology.devices) {
    PJRT_Device& device = client->owned_devices.emplace_back();
    device.description = {id, process, "MULTICPU:" + std::to_string(id)};
    client->devices.push_back(&device);
    if (process != client->process) continue;
    device.local_index = static_cast<int>(client->local_devices.size());
    device.memory = &client->owned_memories.emplace_back(PJRT_Memory{&device});
    client->local_devices.push_back(&device);
    client->memories.push_back(device.memory);
  }
  return client;
}

void AddDeviceCalls(PJRT_Api& api) {
  PJRT_CALL(PJRT_Device_GetDescription, { a->device_description = &a->device->description; });
  PJRT_CALL(PJRT_Device_IsAddressable, { a->is_addressable = a->device->memory != nullptr; });
  PJRT_CALL(PJRT_Device_LocalHardwareId, { a->local_hardware_id = a->device->local_index; });
  PJRT_CALL(PJRT_Device_DefaultMemory, { a->memory = a->device->memory; });
  PJRT_CALL(PJRT_Device_AddressableMemories, {
    a->memories = &a->device->memory;
    a->num_memories = a->device->memory ? 1 : 0;
  });
  PJRT_CALL(PJRT_Device_MemoryStats, {
    MemoryUse use = MemoryUseOf(a->device->local_index);
    a->bytes_in_use = use.bytes;
    a->peak_bytes_in_use = use.peak_bytes;
    a->bytes_limit =
        MemoryLimit() ? MemoryLimit() : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    a->peak_bytes_in_use_is_set = a->bytes_limit_is_set = true;
    a->num_allocs_is_set = a->largest_alloc_size_is_set = a->bytes_reserved_is_set = false;
    a->peak_bytes_reserved_is_set = a->bytes_reservable_limit_is_set = false;
    a->largest_free_block_bytes_is_set = a->pool_bytes_is_set = a->peak_pool_bytes_is_set = false;
  });

  PJRT_CALL(PJRT_DeviceDescription_Id, { a->id = a->device_description->id; });
  PJRT_CALL(PJRT_DeviceDescription_ProcessIndex,
            { a->process_index = a->device_description->process; });
  PJRT_CALL(PJRT_DeviceDescription_Attributes, { a->num_attributes = 0; });
  PJRT_CALL(PJRT_DeviceDescription_Kind, { SetText("cpu", a->device_kind, a->device_kind_size); });
  PJRT_CALL(PJRT_DeviceDescription_DebugString,
            { SetText(a->device_description->name, a->debug_string, a->debug_string_size); });
  PJRT_CALL(PJRT_DeviceDescription_ToString,
            { SetText(a->device_description->name, a->to_string, a->to_string_size); });

  PJRT_CALL(PJRT_Memory_Id, { a->id = a->memory->device->description.id; });
  PJRT_CALL(PJRT_Memory_Kind, { SetText("device", a->kind, a->kind_size); });
  PJRT_CALL(PJRT_Memory_Kind_Id, { a->kind_id = 0; });
  PJRT_CALL(PJRT_Memory_DebugString, {
    SetText(a->memory->device->description.name, a->debug_string, a->debug_string_size);
  });
  PJRT_CALL(PJRT_Memory_ToString,
            { SetText(a->memory->device->description.name, a->to_string, a->to_string_size); });
  PJRT_CALL(PJRT_Memory_AddressableByDevices, {
    a->devices = &a->memory->device;
    a->num_devices = 1;
  });
}

}  // namespace

void AddClientCalls(PJRT_Api& api) {
  PJRT_CALL(PJRT_Client_Create, { a->client = MakeClient(Connect()); });
  PJRT_CALL(PJRT_Client_Destroy, { delete a->client; });
  // torch_xla picks its lowerings by this name.
  PJRT_CALL(PJRT_Client_PlatformName, { SetText("cpu", a->platform_name, a->platform_name_size); });
  PJRT_CALL(PJRT_Client_PlatformVersion,
            { SetText("MULTICPU", a->platform_version, a->platform_version_size); });
  PJRT_CALL(PJRT_Client_ProcessIndex, { a->process_index = a->client->process; });
  PJRT_CALL(PJRT_Client_Devices, {
    a->devices = a->client->devices.data();
    a->num_devices = a->client->devices.size();
  });
  PJRT_CALL(PJRT_Client_AddressableDevices, {
    a->addressable_devices = a->client->local_devices.data();
    a->num_addressable_devices = a->client->local_devices.size();
  });
  PJRT_CALL(PJRT_Client_AddressableMemories, {
    a->addressable_memories = a->client->memories.data();
    a->num_addressable_memories = a->client->memories.size();
  });
  AddDeviceCalls(api);
}

}  // namespace multicpu
