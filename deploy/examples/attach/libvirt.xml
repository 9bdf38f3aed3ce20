<!-- A guest whose disk is served by tercet-attach@db. It needs libvirt 7.1 or later. -->
<domain type='kvm'>
  <name>db</name>
  <memory unit='GiB'>4</memory>
  <vcpu>4</vcpu>
  <!-- tercet attach reads and writes the guest's memory, so that must be shared. -->
  <memoryBacking>
    <source type='memfd'/>
    <access mode='shared'/>
  </memoryBacking>
  <os>
    <type arch='x86_64' machine='q35'>hvm</type>
  </os>
  <features>
    <acpi/>
    <apic/>
  </features>
  <devices>
    <disk type='vhostuser' device='disk'>
      <driver name='qemu' type='raw' queues='4'/>
      <source type='unix' path='/run/tercet-attach/db/disk.sock'>
        <!-- Without this, the guest's disk hangs after a restart of tercet attach. -->
        <reconnect enabled='yes' timeout='1'/>
      </source>
      <target dev='vda' bus='virtio'/>
    </disk>
    <console type='pty'/>
  </devices>
</domain>
