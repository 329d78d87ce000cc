/** A transport wrapper that injects network faults, deterministically for a given `seed`. */
import { setTimeout as sleep } from 'node:timers/promises';
import type { Transport } from '../exchange/transport.ts';

/** The probability of each fault per request. */
export interface Faults {
  seed: number;
  /** Connection resets before the request is sent, during the response body, or after it. */
  resets?: number;
  delays?: number;
  /** The request reaches the output buffer twice, and the first response is discarded. */
  repeats?: number;
  flippedBits?: number;
}

const MAX_DELAY_MS = 5;

export function createSeededRandom(seed: number): () => number {
  let state = seed | 0;
  return () => {
    state = (Math.imul(state, 1664525) + 1013904223) | 0;
    return (Math.imul(state ^ (state >>> 16), 0x45d9f3b) >>> 0) / 2 ** 32;
  };
}

export function createFaultInjector({
  seed,
  resets = 0,
  delays = 0,
  repeats = 0,
  flippedBits = 0,
}: Faults): (transport: Transport) => Transport {
  const random = createSeededRandom(seed);
  const getRandomInteger = (limit: number) => Math.floor(random() * limit);
  const createResetError = () => Object.assign(new Error('the connection was reset'), { code: 'ECONNRESET' });
  return (transport) => async (request, onChunk) => {
    const resetPhase = random() < resets ? (['before', 'during', 'after'] as const)[getRandomInteger(3)] : undefined;
    let shouldFlipBit = random() < flippedBits;
    if (random() < delays) await sleep(getRandomInteger(MAX_DELAY_MS));
    if (resetPhase === 'before') throw createResetError();
    if (random() < repeats) await transport(request, () => {});
    await transport(request, (chunk) => {
      const bytes = new Uint8Array(resetPhase === 'during' ? chunk.subarray(0, getRandomInteger(chunk.length)) : chunk);
      if (shouldFlipBit) bytes[getRandomInteger(bytes.length)] ^= 1 << getRandomInteger(8);
      shouldFlipBit = false;
      onChunk(bytes);
      if (resetPhase === 'during') throw createResetError();
    });
    if (resetPhase === 'after') throw createResetError();
  };
}
