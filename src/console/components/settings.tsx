import { useState } from 'preact/hooks';
import type { SettingView } from '../api-types.ts';
import { LongText, Section, Table } from './basics.tsx';

const ORIGIN_LABELS: Record<SettingView['origin'], string> = {
  default: 'the default',
  config: 'the --config file',
  job: "the job's code",
  environment: 'the environment',
  set: '--set',
  deploy: 'the deploy',
  start: 'the start of this run',
};

export function Settings({ settings }: { settings: SettingView[] }) {
  const [showsDefaults, setShowsDefaults] = useState(false);
  const visibleSettings = settings.filter(({ origin }) => showsDefaults || origin !== 'default');
  const toggle = (
    <label>
      <input type="checkbox" checked={showsDefaults} onChange={() => setShowsDefaults(!showsDefaults)} /> Show defaults
    </label>
  );
  return (
    <Section title="Settings" aside={toggle}>
      {visibleSettings.length === 0 ? (
        <p class="quiet">Every setting has its default.</p>
      ) : (
        <Table label="Settings" columns={['Setting', 'Value', 'From']}>
          {visibleSettings.map(({ name, value, origin }) => (
            <tr key={name}>
              <td class="code">{name}</td>
              <td class="code">
                <LongText text={value} />
              </td>
              <td class={origin === 'default' ? 'quiet' : undefined}>{ORIGIN_LABELS[origin]}</td>
            </tr>
          ))}
        </Table>
      )}
    </Section>
  );
}
