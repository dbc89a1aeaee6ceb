
// Operand tiles in LDS: rows of ROW_BYTES, moved in chunks of 16 bytes.

typedef Word<16>::Type Chunk;

// Where a chunk lies. Chunks trade places from row to row, so that eight rows' chunks of one number, and eight
// chunks in a row, each cover all the banks.
template <int ROW_BYTES> DEVICE u32 chunk_offset(u32 row, u32 chunk) {
  return row * ROW_BYTES + (chunk ^ (ROW_BYTES < 128 ? row / (128 / ROW_BYTES) % (ROW_BYTES / 16) : row % 8)) * 16;
}

// A chunk that lies in global memory as it is, or is all zeros if not present.
struct StoredChunk {
  const char* address;
  bool present;
};

// The same, with a byte other than zero where it is not present.
struct FilledChunk {
  StoredChunk stored;
  u8 fill;

  DEVICE Chunk filling() const {
    const u32 word = fill * 0x01010101u;
    return bits_as<Chunk>(Pack<u32, 4>{{word, word, word, word}});
  }
};

// A chunk in registers, on its way to LDS. If it is not present its bits mean nothing.
struct HeldChunk {
  Chunk bits;
  bool present;
};
