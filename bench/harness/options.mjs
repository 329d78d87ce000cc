import { join, resolve } from 'node:path';
import { Command, InvalidArgumentError } from 'commander';
import { INTERFACES } from '../width/interfaces.mjs';
import { KINDS } from '../width/kinds.mjs';
import { resolveProjectPath } from './paths.mjs';
import { PEERS } from './peers.mjs';
import { WORKLOADS } from './workloads.mjs';

const formatNames = (table) => table.map(({ name }) => name).join(', ');

const createListParser = (table) => (text) =>
  [...new Set(text.split(','))].map((name) => {
    const entry = table.find((candidate) => candidate.name === name);
    if (!entry) throw new InvalidArgumentError(`Choose from ${formatNames(table)}.`);
    return entry;
  });

const createPositiveParser = (isValid, kind) => (text) => {
  const value = Number(text);
  if (!(isValid(value) && value > 0)) throw new InvalidArgumentError(`Expected ${kind} greater than 0.`);
  return value;
};

export function parseOptions(sections) {
  const options = new Command('npm run bench --')
    .option('--only <a,b>', `sections to run: ${formatNames(sections)}`, createListParser(sections))
    .option('--all', `also run ${formatNames(sections.filter(({ isOptional }) => isOptional))} (needs 7GB of data)`)
    .option('--workloads <a,b>', `workloads to run: ${formatNames(WORKLOADS)}`, createListParser(WORKLOADS))
    .option('--kinds <a,b>', `kinds of job in width: ${formatNames(KINDS)}`, createListParser(KINDS))
    .option('--interfaces <a,b>', `interfaces in width: ${formatNames(INTERFACES)}`, createListParser(INTERFACES))
    .option(
      '--runs <count>',
      'the number of timed runs per median',
      createPositiveParser(Number.isInteger, 'an integer'),
      5,
    )
    .option(
      '--scale <factor>',
      "multiplies every section's scale",
      createPositiveParser(Number.isFinite, 'a number'),
      1,
    )
    .option('--peers <dir>', 'a conda environment with the peers (default: the Python on PATH)')
    .option('--flink <dir>', 'an environment with apache-flink (default: that of the other peers)')
    .option('--without <a,b>', `peers to exclude: ${formatNames(PEERS)}`, createListParser(PEERS))
    .option('--work <dir>', 'the directory for generated data (default: bench/.work)')
    .option('--json <file>', 'the file for raw measurements (default: results.json in the --work directory)')
    .exitOverride(({ exitCode }) => process.exit(exitCode === 0 ? 0 : 2))
    .parse()
    .opts();
  const workDirectory = resolve(options.work ?? resolveProjectPath('bench/.work'));
  return {
    sections: options.only ?? sections.filter(({ isOptional }) => options.all || !isOptional),
    workloads: options.workloads ?? WORKLOADS,
    kinds: options.kinds ?? KINDS,
    interfaces: options.interfaces ?? INTERFACES,
    runs: options.runs,
    scale: options.scale,
    peersDir: options.peers && resolve(options.peers),
    flinkDir: options.flink && resolve(options.flink),
    without: options.without ?? [],
    workDirectory,
    json: resolve(options.json ?? join(workDirectory, 'results.json')),
  };
}
