import { formatBytes } from '../base/settings/units.ts';
import { createCoordinator } from '../cluster/launch.ts';
import type { EdgeInfo, Graph, StageInfo } from '../plan/graph.ts';
import { createLaunchOptions, type JobOptions } from './options.ts';

const formatRoute = ({ route, isOrdered, spills }: EdgeInfo) =>
  `${isOrdered ? 'ordered ' : ''}${route}${spills ? ', spilling' : ''}`;

/** Returns the edges, plus one link per journal, from the stage that writes the journal to the stage that reads it. */
const getLinks = ({ stages, edges }: Graph) => [
  ...edges.map((edge) => ({ ...edge, route: formatRoute(edge) })),
  ...stages
    .filter(({ reads }) => reads !== undefined)
    .map(({ id, reads }) => ({ from: stages.findIndex(({ feeds }) => feeds === reads), to: id, route: 'journal' })),
];

function formatStageSize({ tasks, splits, bytes }: StageInfo): string {
  const parts = [`${tasks} ${tasks === 1 ? 'task' : 'tasks'}`];
  if (splits !== undefined && splits < Infinity) parts.push(`${splits} ${splits === 1 ? 'split' : 'splits'}`);
  if (bytes !== undefined && bytes < Number.MAX_SAFE_INTEGER) parts.push(formatBytes(bytes));
  return parts.join(', ');
}

/** Escapes quotes, brackets and markup as entity codes, since Mermaid would otherwise parse them inside a label. */
const escapeMermaid = (text: string) =>
  text.replaceAll(/[^\w ,./()→…-]/gu, (character) => `#${character.codePointAt(0)};`);

export const FORMATTERS = {
  text: ({ stages, edges }: Graph, notes: string[]) =>
    [
      ...stages.flatMap((stage) => [
        `Stage ${stage.id}: ${formatStageSize(stage)}`,
        ...getLinks({ stages, edges })
          .filter(({ to }) => to === stage.id)
          .map((link) => `  from stage ${link.from} by ${link.route}`),
        `  ${stage.steps.join(' → ') || 'pass-through'}`,
      ]),
      ...notes.map((note) => `Note: ${note}`),
    ].join('\n'),
  json: (graph: Graph, notes: string[]) => JSON.stringify({ ...graph, notes }, null, 2),
  mermaid: ({ stages, edges }: Graph, notes: string[]) =>
    [
      'flowchart TD',
      ...stages.map(
        (stage) =>
          `  s${stage.id}["${[`Stage ${stage.id}, ${formatStageSize(stage)}`, ...stage.steps].map(escapeMermaid).join('<br/>')}"]`,
      ),
      ...getLinks({ stages, edges }).map((link) => `  s${link.from} -->|${link.route}| s${link.to}`),
      ...notes.map((note, i) => `  n${i}>"${escapeMermaid(note)}"]`),
    ].join('\n'),
};

export async function runExplainCommand(
  file: string,
  options: JobOptions & { format: keyof typeof FORMATTERS },
): Promise<number> {
  const { graph, notes } = await createCoordinator(
    createLaunchOptions(file, options, (text) => process.stderr.write(text)),
  ).explainJob();
  console.log(FORMATTERS[options.format](graph, notes));
  return 0;
}
