/** Native Snappy codec. Output is copied, because external buffers are freed only between event loop tasks. */
import { loadSnappy } from './library.ts';

export const compressSnappy = (bytes: Uint8Array): Uint8Array =>
  loadSnappy().compressSync(bytes, { copyOutputData: true });

/** Validates the block's length prefix against `length`, because the library allocates that size without checking. */
export function decompressSnappy(block: Uint8Array, length: number): Uint8Array {
  let declaredLength = 0;
  for (let i = 0; i < Math.min(5, block.length); i++) {
    declaredLength += (block[i] & 0x7f) * 2 ** (7 * i);
    if (block[i] < 0x80) break;
  }
  if (declaredLength !== length)
    throw new Error(`a Snappy block declares ${declaredLength} bytes, expected ${length} from the page header`);
  return length === 0 ? new Uint8Array(0) : (loadSnappy().uncompressSync(block, { copyOutputData: true }) as Buffer);
}
