import { expect, test } from 'vitest';
import { getFixturePath, runMillrace } from './cli.ts';

const explainPlan = (format: string) =>
  runMillrace(
    'explain',
    getFixturePath('plan'),
    '--format',
    format,
    '--set',
    'worker.threads=2',
    '--set',
    'worker.memory=1GB',
  );

/** Four joins: a small right side, a large right side, an explicit strategy, and a strategy invalid for a full join. */
const EXPECTED_JOINS = [
  'semi join broadcast',
  'anti join partitioned',
  'inner join partitioned',
  'full join partitioned',
];
const SINGLE_TASK_NOTE = /count.*runs as a single task.*aggregate/;

test('text shows the join strategies, the routes and the single-task operator', async () => {
  const text = await explainPlan('text');
  expect(text.match(/\w+ join \w+/g)).toEqual(EXPECTED_JOINS);
  for (const route of ['broadcast', 'hash', 'range', 'gather'])
    expect(text).toMatch(new RegExp(`by (ordered )?${route}`));
  expect(text).toMatch(SINGLE_TASK_NOTE);
});

test('JSON and Mermaid show the same graph', async () => {
  const [json, mermaid] = await Promise.all([explainPlan('json'), explainPlan('mermaid')]);
  const { stages, edges, notes } = JSON.parse(json);
  expect(JSON.stringify(stages).match(/\w+ join \w+/g)).toEqual(EXPECTED_JOINS);
  expect(notes).toEqual([expect.stringMatching(SINGLE_TASK_NOTE)]);
  expect(mermaid).toMatch(/^flowchart TD\n/);
  expect(mermaid.match(/\w+ join \w+/g)).toEqual(EXPECTED_JOINS);
  expect(mermaid).toMatch(SINGLE_TASK_NOTE);
  for (const { id } of stages) expect(mermaid).toContain(`s${id}["Stage ${id},`);
  for (const { from, to, route } of edges)
    expect(mermaid).toMatch(new RegExp(`s${from} -->\\|.*${route}.*\\| s${to}\n`));
});
