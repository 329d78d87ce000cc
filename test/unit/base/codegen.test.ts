import { expect, test, vi } from 'vitest';
import { evaluateCode, generateObjectLiteral } from '../../../src/base/codegen.ts';

test('wide records with many alternating shapes are built without recompilation', () => {
  const commonNames = Array.from({ length: 130 }, (_, i) => `k${i}`);
  const shapes = Array.from({ length: 100 }, (_, i) => [...commonNames, `"x${i}`]);
  const builders = shapes.map((names) =>
    evaluateCode<() => object>({}, `return () => (${generateObjectLiteral(names.map((name) => [name, '1']))});`),
  );
  for (const build of builders) build();
  const functionSpy = vi.spyOn(globalThis, 'Function');
  const records = builders.map((build) => build());
  const compilationCount = functionSpy.mock.calls.length;
  functionSpy.mockRestore();
  expect(compilationCount).toBe(0);
  expect(records.map((record) => Object.keys(record))).toEqual(shapes);
});
