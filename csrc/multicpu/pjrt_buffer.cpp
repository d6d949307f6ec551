// The PJRT calls that move data between the host and buffers. None of them takes the GIL.
#include <cstring>
#include <stdexcept>

#include "pjrt_types.h"

namespace multicpu {
namespace {

using Upload = PJRT_Client_BufferFromHostBuffer_Args;

bool IsRowMajor(const Upload& upload, size_t item_bytes) {
  auto expected = static_cast<int64_t>(item_bytes);
  for (size_t axis = upload.num_byte_strides; axis-- > 0; expected *= upload.dims[axis]) {
    if (upload.dims[axis] != 1 && upload.byte_strides[axis] != expected) return false;
  }
  return true;
}

// Returns the end of what it wrote.
char* CopyStrided(const Upload& upload, size_t item_bytes, size_t axis, const char* from,
                  char* to) {
  if (axis == upload.num_dims) return static_cast<char*>(mempcpy(to, from, item_bytes));
  for (int64_t i = 0; i < upload.dims[axis]; ++i) {
    to = CopyStrided(upload, item_bytes, axis + 1, from + i * upload.byte_strides[axis], to);
  }
  return to;
}

void BufferFromHost(Upload& upload) {
  const std::vector<size_t>& type_bytes = upload.client->type_bytes;
  size_t item_bytes = upload.type < type_bytes.size() ? type_bytes[upload.type] : 0;
  if (!item_bytes) {
    throw std::runtime_error("MULTICPU has no PJRT_Buffer_Type " + std::to_string(upload.type));
  }
  Shape shape{upload.type, {upload.dims, upload.dims + upload.num_dims}, item_bytes};
  for (int64_t size : shape.dims) shape.bytes *= size;
  PJRT_Device* device = upload.memory ? upload.memory->device : upload.device;
  RequireRoom(device->local_index, shape.bytes, "An upload");
  Queue::Of(device->local_index).WaitForRoom();

  auto done_with_host = std::make_shared<Event>();
  std::shared_ptr<const void> memory;
  bool row_major = IsRowMajor(upload, item_bytes);
  if (shape.bytes && row_major && reinterpret_cast<uintptr_t>(upload.data) % kAlignment == 0 &&
      upload.host_buffer_semantics != PJRT_HostBufferSemantics_kImmutableOnlyDuringCall) {
    // torch_xla uploads from a private copy, so the buffer can simply keep that.
    memory = {upload.data, [done_with_host](const void*) { done_with_host->Complete(); }};
  } else {
    std::shared_ptr<void> copy = AllocateAligned(shape.bytes);
    if (!row_major) {
      CopyStrided(upload, item_bytes, 0, static_cast<const char*>(upload.data),
                  static_cast<char*>(copy.get()));
    } else if (shape.bytes) {
      std::memcpy(copy.get(), upload.data, shape.bytes);
    }
    memory = std::move(copy);
    done_with_host->Complete();
  }
  upload.buffer = new PJRT_Buffer{
      std::make_shared<Buffer>(std::move(shape), device->local_index, std::move(memory)), device};
  upload.done_with_host_buffer = new PJRT_Event{done_with_host};
}

PJRT_Buffer* CopyTo(Buffer& source, PJRT_Device* device) {
  std::shared_ptr<void> copy = AllocateAligned(source.shape.bytes);
  if (Failure failure = source.Read(copy.get())) throw std::runtime_error(*failure);
  std::shared_ptr<const void> memory = std::move(copy);
  return new PJRT_Buffer{std::make_shared<Buffer>(source.shape, device->local_index, memory),
                         device};
}

}  // namespace

void AddBufferCalls(PJRT_Api& api) {
  PJRT_CALL(PJRT_Client_BufferFromHostBuffer, { BufferFromHost(*a); });
  PJRT_CALL(PJRT_Buffer_Destroy, { delete a->buffer; });
  PJRT_CALL(PJRT_Buffer_ElementType,
            { a->type = static_cast<PJRT_Buffer_Type>(a->buffer->buffer->shape.type); });
  PJRT_CALL(PJRT_Buffer_Dimensions, {
    a->dims = a->buffer->buffer->shape.dims.data();
    a->num_dims = a->buffer->buffer->shape.dims.size();
  });
  PJRT_CALL(PJRT_Buffer_UnpaddedDimensions, {
    a->unpadded_dims = a->buffer->buffer->shape.dims.data();
    a->num_dims = a->buffer->buffer->shape.dims.size();
  });
  PJRT_CALL(PJRT_Buffer_DynamicDimensionIndices, { a->num_dynamic_dims = 0; });
  PJRT_CALL(PJRT_Buffer_OnDeviceSizeInBytes,
            { a->on_device_size_in_bytes = a->buffer->buffer->shape.bytes; });
  PJRT_CALL(PJRT_Buffer_Device, { a->device = a->buffer->device; });
  PJRT_CALL(PJRT_Buffer_Memory, { a->memory = a->buffer->device->memory; });
  PJRT_CALL(PJRT_Buffer_IsDeleted, { a->is_deleted = a->buffer->buffer->IsDonated(); });
  // As on a TPU, the host reaches the bytes only through a transfer.
  PJRT_CALL(PJRT_Buffer_IsOnCpu, { a->is_on_cpu = false; });
  PJRT_CALL(PJRT_Buffer_ReadyEvent, { a->event = new PJRT_Event{a->buffer->buffer->ready}; });
  PJRT_CALL(PJRT_Buffer_CopyToDevice,
            { a->dst_buffer = CopyTo(*a->buffer->buffer, a->dst_device); });
  PJRT_CALL(PJRT_Buffer_CopyToMemory,
            { a->dst_buffer = CopyTo(*a->buffer->buffer, a->dst_memory->device); });
  // Waits here, where the GIL can be let go, and not in the caller's wait for the event.
  PJRT_CALL(PJRT_Buffer_ToHostBuffer, {
    Buffer& source = *a->src->buffer;
    Failure failure;
    if (!a->dst) {
      a->dst_size = source.shape.bytes;
      failure = source.ready->Await();
    } else if (a->dst_size < source.shape.bytes) {
      failure = "The host buffer is smaller than the device buffer.";
    } else {
      failure = source.Read(a->dst);
    }
    a->event = new PJRT_Event{Event::Completed(std::move(failure))};
  });
}

}  // namespace multicpu
