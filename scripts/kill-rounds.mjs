// Sends SIGKILL to streaming runs at seeded times, resumes them, and checks that the sink has each record exactly once.
import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describeRound, planRound } from './kill-rounds/plan.mjs';
import { Round } from './kill-rounds/round.mjs';
import { parseRoundOptions } from './seeded.mjs';

const { rounds, seed, first, parallel, logs } = parseRoundOptions('kill-rounds', 3).opts();
const startedMs = Date.now();
const formatElapsedSeconds = (startMs) => ((Date.now() - startMs) / 1000).toFixed(1);
const roundNumbers = Array.from({ length: rounds }, (_, i) => first + i).values();
const deliveredKills = [];
let failedCount = 0;

// Exits through `process.exit` on a signal, so that each running round's exit listener cleans up.
process.setMaxListeners(0);
for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => process.exit(130));

async function runRounds() {
  for (const number of roundNumbers) {
    const plan = planRound(seed, number);
    const round = new Round(plan);
    const roundStartMs = Date.now();
    const error = await round.run().catch((failure) => failure);
    deliveredKills.push(...round.deliveredKills);
    const status = error ? 'FAILED' : 'passed';
    console.log(
      `round ${number}: ${status} in ${formatElapsedSeconds(roundStartMs)} s. ${describeRound(plan, round.deliveredKills)}`,
    );
    if (!error) continue;
    failedCount++;
    const file = join(logs, `seed-${seed}-round-${number}.log`);
    mkdirSync(logs, { recursive: true });
    writeFileSync(file, round.log);
    console.log(`  ${error.message}\n  Its log is ${file}. Repeat it with --seed ${seed} --first ${number} --rounds 1`);
  }
}

await Promise.all(Array.from({ length: parallel }, runRounds));
const countKills = (target) => deliveredKills.filter((kill) => kill.target === target).length;
console.log(
  `\n${rounds} rounds in ${formatElapsedSeconds(startedMs)} s: ${rounds - failedCount} passed, ${failedCount} failed. ` +
    `Delivered kills: ${countKills('command')} of the command, ${countKills('worker')} of a worker.`,
);
process.exit(failedCount > 0 || deliveredKills.length === 0 ? 1 : 0);
