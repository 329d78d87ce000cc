/** Block compression and checksums. The libraries load lazily, so a single-worker run does not load them. */
import { createRequire } from 'node:module';
import type { Settings } from './settings/settings.ts';

const requireModule = createRequire(import.meta.url);

export type CodecName = Settings['exchange.compression-codec'];

export interface Codec {
  name: CodecName;
  compress(raw: Uint8Array): Uint8Array;
  /** Returns the uncompressed size in the header. Callers must validate it: both libraries allocate it unchecked. */
  getDeclaredSize(block: Uint8Array): number | null;
  decompress(block: Uint8Array): Uint8Array | null;
}

export const NO_CODEC: Codec = {
  name: 'NONE',
  compress: (raw) => raw,
  getDeclaredSize: (block) => block.length,
  decompress: (block) => block,
};

export const toBuffer = (bytes: ArrayBufferView): Buffer =>
  Buffer.from(bytes.buffer, bytes.byteOffset, bytes.byteLength);

function loadLz4Codec(): Codec {
  const { compressSync, uncompressSync } = requireModule('lz4-napi') as typeof import('lz4-napi');
  return {
    name: 'LZ4',
    compress: (raw) => compressSync(toBuffer(raw)),
    getDeclaredSize: (block) => (block.length < 4 ? null : toBuffer(block).readUInt32LE(0)),
    decompress: (block) => uncompressSync(block),
  };
}

interface ZstdLibrary {
  Generic: new () => { contentSize(block: Uint8Array): number | null };
  Simple: new () => {
    compress(raw: Uint8Array, level: number): Uint8Array | null;
    decompress(block: Uint8Array): Uint8Array | null;
  };
}

const ZSTD_LEVEL = 1;

async function loadZstdCodec(): Promise<Codec> {
  const { ZstdCodec } = requireModule('zstd-codec') as {
    ZstdCodec: { run(onReady: (library: ZstdLibrary) => void): void };
  };
  const library = await new Promise<ZstdLibrary>((resolve) => ZstdCodec.run(resolve));
  const generic = new library.Generic();
  const simple = new library.Simple();
  return {
    name: 'ZSTD',
    compress: (raw) => simple.compress(raw, ZSTD_LEVEL) ?? raw,
    getDeclaredSize: (block) => generic.contentSize(block),
    decompress: (block) => simple.decompress(block),
  };
}

let zstdCodec: Promise<Codec> | undefined;

export async function loadCodec(name: CodecName): Promise<Codec> {
  if (name === 'NONE') return NO_CODEC;
  if (name === 'LZ4') return loadLz4Codec();
  zstdCodec ??= loadZstdCodec();
  return zstdCodec;
}

let crc32Library: typeof import('@node-rs/crc32') | undefined;

/** Uses CRC-32 because this library computes CRC-32C at less than half the speed. */
export function computeCrc32(bytes: Uint8Array, previousChecksum = 0): number {
  crc32Library ??= requireModule('@node-rs/crc32') as typeof import('@node-rs/crc32');
  return crc32Library.crc32(bytes, previousChecksum);
}
