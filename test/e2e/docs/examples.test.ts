import { spawnSync } from 'node:child_process';
import { existsSync, globSync, mkdirSync, symlinkSync } from 'node:fs';
import { delimiter, join } from 'node:path';
import { transformSync } from 'esbuild';
import { expect, test } from 'vitest';
import { createProject } from '../../support/cli.ts';
import { createTempDirectory, readText, resolveRepoPath } from '../../support/files.ts';
import { type CodeBlock, EXAMPLES, extractFiles, PAGES, parseCodeBlocks, toModuleSource } from './blocks.ts';
import { INPUTS, PARAMS } from './inputs.ts';

const NEEDS_SERVICE = /from '(pg|millrace\/(postgres|nats))'|s3:\/\//;
const ENTRY_POINTS = {
  millrace: [resolveRepoPath('dsl/index.ts')],
  'millrace/testing': [resolveRepoPath('src/testing/index.ts')],
  'millrace/*': [resolveRepoPath('dsl/*.ts')],
};

/** Creates a project directory with the page's files and Millrace installed. */
function createDocsProject(page: string, files: Record<string, string> = {}) {
  const docsProject = createProject({ ...INPUTS, ...extractFiles(page), ...files });
  mkdirSync(join(docsProject.directory, 'node_modules/.bin'), { recursive: true });
  const links = { millrace: '', 'fast-check': 'node_modules/fast-check', '.bin/millrace': 'dist/cli.cjs' };
  for (const [name, target] of Object.entries(links))
    symlinkSync(resolveRepoPath(target), join(docsProject.directory, 'node_modules', name));
  return docsProject;
}

function runCommand(command: string, cwd: string): string {
  const env = { ...process.env, PATH: `${join(cwd, 'node_modules/.bin')}${delimiter}${process.env.PATH}` };
  const { status, stdout, stderr } = spawnSync(command, { cwd, env, shell: true, encoding: 'utf8', timeout: 100_000 });
  expect(status, stdout + stderr).toBe(0);
  return stdout;
}

test('every example passes type checking', () => {
  const modules = EXAMPLES.map((block) => [`${block.page}.line-${block.line}.mts`, toModuleSource(block)]);
  const config = {
    extends: resolveRepoPath('tsconfig.json'),
    compilerOptions: {
      rootDir: '/',
      noEmit: true,
      emitDeclarationOnly: false,
      noUnusedLocals: false,
      paths: ENTRY_POINTS,
    },
    include: ['**/*.mts'],
  };
  const directory = createTempDirectory({ ...Object.fromEntries(modules), 'tsconfig.json': JSON.stringify(config) });
  symlinkSync(resolveRepoPath('node_modules'), join(directory, 'node_modules'));
  expect(modules.length).toBeGreaterThan(0);
  runCommand('tsc', directory);
});

function runScript(block: CodeBlock): void {
  const { code } = transformSync(block.text, { loader: 'ts' });
  runCommand('node script.mjs', createDocsProject(block.page, { 'script.mjs': code }).directory);
}

async function runJob(block: CodeBlock, source: string): Promise<void> {
  const { directory, startCli } = createDocsProject(block.page, { 'job.ts': source });
  const params = PARAMS[source.match(/name: '(.*?)'/)?.[1] ?? ''] ?? [];
  const stream = source.match(/fromHttp.*\('(.+)'\)/)?.[1];
  const flags = [...params.flatMap((param) => ['-p', param]), ...(stream ? ['--port=0'] : [])];
  const { child, exitResult, waitForLog } = startCli(['run', 'job.ts', ...flags]);

  // An unbounded job is interrupted after its first output.
  const isUnbounded = stream || source.includes('follow: true');
  if (stream) {
    const [origin] = (await waitForLog('http://127.0.0.1:')).match(/http:\/\/[\d.:]+/) ?? [];
    const response = await fetch(`${origin}/v1/streams/${stream}`, {
      method: 'POST',
      headers: { authorization: `Bearer ${readText(directory, '.millrace/tokens/ingest').trim()}` },
      body: [1000, 2000, 70_000].map((timestampMs) => JSON.stringify({ page: '/', at: timestampMs })).join('\n'),
    });
    expect(response.ok).toBe(true);
    await expect.poll(() => globSync('*/part-*', { cwd: directory }).length).toBeGreaterThan(0);
    child.kill('SIGINT');
  } else if (isUnbounded) child.stdout.once('data', () => child.kill('SIGINT'));

  const { code, stderr } = await exitResult;
  expect(code, stderr).toBe(isUnbounded ? 130 : 0);
}

test.for(EXAMPLES.filter(({ text }) => !NEEDS_SERVICE.test(text)))('the example at $page:$line runs', async (block) => {
  const source = toModuleSource(block);
  await (source.includes('export default job(') ? runJob(block, source) : runScript(block));
});

const getConsoleBlocks = (page: string) => parseCodeBlocks(page).filter(({ language }) => language === 'console');

test.for(PAGES.filter((page) => getConsoleBlocks(page).length > 0))(
  'the commands in %s print the documented output',
  (page) => {
    const { directory } = createDocsProject(page);
    for (const step of getConsoleBlocks(page).flatMap(({ text }) => text.split(/^\$ /m).slice(1))) {
      const [command, ...expectedLines] = step.split('\n');
      // Without the local symlink, npx would query the npm registry.
      expect(runCommand(command.replace(/^npx /, ''), directory)).toBe(expectedLines.join('\n'));
    }
  },
);

test('the reference lists every page and every exported name', async () => {
  const index = readText(resolveRepoPath('docs/README.md'));
  for (const page of PAGES.filter((candidate) => !candidate.endsWith('README.md')))
    expect(index).toContain(`(${page.slice(5)})`);
  const modules = [
    import('millrace'),
    import('millrace/testing'),
    import('millrace/nats'),
    import('millrace/postgres'),
  ];
  for (const name of (await Promise.all(modules)).flatMap(Object.keys)) expect(index).toContain(`\`${name}\``);
});

test.for(PAGES)('the links in %s resolve to existing targets', (page) => {
  for (const [, path, anchor] of readText(resolveRepoPath(page)).matchAll(
    /\]\((?!https?:)([^)#\s]*)(?:#([^)]+))?\)/g,
  )) {
    const target = path ? join(resolveRepoPath(page), '..', path) : resolveRepoPath(page);
    expect(existsSync(target), path).toBe(true);
    if (!anchor) continue;
    const headings = [...readText(target).matchAll(/^#+ (.+)/gm)].map(([, heading]) => heading.toLowerCase());
    expect(headings.map((heading) => heading.replace(/[^\w -]/g, '').replaceAll(' ', '-'))).toContain(anchor);
  }
});
