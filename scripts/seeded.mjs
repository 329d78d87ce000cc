// Helpers for the chaos rounds and the kill rounds. A round's plan is a pure function of the seed and the round number.
import { createHash } from 'node:crypto';
import { resolve } from 'node:path';
import { Command, InvalidArgumentError } from 'commander';

const createIntegerParser = (max) => (text) => {
  if (/^[1-9]\d*$/.test(text) && Number(text) <= max) return Number(text);
  throw new InvalidArgumentError(`Expected an integer from 1 to ${max}.`);
};

export const parseRoundOptions = (name, parallel) =>
  new Command(`npm run ${name} --`)
    .option('--rounds <count>', 'how many rounds', createIntegerParser(100_000), 50)
    .option('--seed <number>', "the random seed for each round's job and faults", createIntegerParser(2 ** 31), 1)
    .option('--first <round>', 'the first round number, to reproduce a round', createIntegerParser(100_000), 1)
    .option('--parallel <count>', 'the number of concurrent rounds', createIntegerParser(16), parallel)
    .option(
      '--logs <dir>',
      'the log directory for failed rounds',
      (text) => resolve(text),
      resolve(`.millrace/${name}`),
    )
    .parse();

export function createRandom(seed, roundNumber) {
  let drawCount = 0;
  const nextInt = (limit) =>
    createHash('sha256').update(`${seed} ${roundNumber} ${drawCount++}`).digest().readUInt32BE() % limit;
  return { nextInt, pickOne: (choices) => choices[nextInt(choices.length)] };
}

export function assertRecordsEqual(actual, expected) {
  const mismatchIndex = expected.findIndex((record, i) => JSON.stringify(record) !== JSON.stringify(actual[i]));
  if (mismatchIndex >= 0)
    throw new Error(
      `Record ${mismatchIndex} is ${JSON.stringify(actual[mismatchIndex])}, expected ${JSON.stringify(expected[mismatchIndex])}.`,
    );
  if (actual.length !== expected.length)
    throw new Error(`Found ${actual.length} records, expected ${expected.length}.`);
}
