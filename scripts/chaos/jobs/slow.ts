import { setTimeout as sleep } from 'node:timers/promises';
import { source } from 'millrace';

const SPLIT_COUNT = 6;
const STEPS_PER_SPLIT = 10;

/** Emits the integers below `count` in order. Splits take 0.4 to 2.4 s, so some finish much earlier than others. */
export const createSlowSource = (count: number) =>
  source({
    splits: () => Array.from({ length: SPLIT_COUNT }, (_, split) => split),
    async *read(split: number) {
      const recordsPerStep = count / SPLIT_COUNT / STEPS_PER_SPLIT;
      for (let step = split * STEPS_PER_SPLIT; step < (split + 1) * STEPS_PER_SPLIT; step++) {
        await sleep(40 * (split + 1));
        for (let n = step * recordsPerStep; n < (step + 1) * recordsPerStep; n++) yield n;
      }
    },
  });
