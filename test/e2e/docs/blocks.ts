/** Extracts the manual's code blocks. docs/development.md describes the conventions. */
import * as millrace from 'millrace';
import { listFileNames, readText, resolveRepoPath } from '../../support/files.ts';
import * as context from './context.ts';

export interface CodeBlock {
  page: string;
  line: number;
  language: string;
  file?: string;
  text: string;
}

export const PAGES = [
  'README.md',
  ...listFileNames(resolveRepoPath('docs'))
    .filter((name) => name.endsWith('.md'))
    .map((name) => `docs/${name}`),
];

export function parseCodeBlocks(page: string): CodeBlock[] {
  const markdown = readText(resolveRepoPath(page));
  return [...markdown.matchAll(/^ *```(\w*) ?(\S+)?\n(.*?)^ *```$/gms)].map(
    ({ 1: language, 2: file, 3: text, index }) => ({
      page,
      line: markdown.slice(0, index).split('\n').length,
      language,
      file,
      text,
    }),
  );
}

export const EXAMPLES = PAGES.flatMap(parseCodeBlocks).filter(({ language }) => /^(ts|typescript)$/.test(language));

export const extractFiles = (page: string): Record<string, string> =>
  Object.fromEntries(parseCodeBlocks(page).flatMap(({ file, text }) => (file ? [[file, text]] : [])));

/** Wraps a block without imports in a job definition, as the job's `flow`. */
export function toModuleSource({ text }: CodeBlock): string {
  if (/^import /m.test(text)) return text;
  return `import { ${Object.keys(millrace)} } from 'millrace';
import { ${Object.keys(context)}, type Trip } from ${JSON.stringify(resolveRepoPath('test/e2e/docs/context.ts'))};
const flow = () => ${text}
export default job({ name: 'fragment', flow });
`;
}
